from drpipe.cli import main

main()
