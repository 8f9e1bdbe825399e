from duplex_server.cli.commands import main

main()
