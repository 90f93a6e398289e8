from fastrpn.cli import main

main()
