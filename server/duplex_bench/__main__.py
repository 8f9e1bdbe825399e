from duplex_bench.cli.commands import main

main()
