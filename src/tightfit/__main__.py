from tightfit.cli import main

main()
