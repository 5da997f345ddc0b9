from liger_dist.commands.cli import main

main()
