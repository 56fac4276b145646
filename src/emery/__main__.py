from emery.cli.main import main

main()
