from fedsyn.cli.main import main

main()
