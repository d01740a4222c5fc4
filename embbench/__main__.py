from embbench.cli.main import main

main()
