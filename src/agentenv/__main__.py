from agentenv.cli.main import main

main()
