from jaxconv.cli.main import main

main()
