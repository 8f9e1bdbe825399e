from duplex_train.cli import main

main()
