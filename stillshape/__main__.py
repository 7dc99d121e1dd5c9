from stillshape.cli import main

main()
