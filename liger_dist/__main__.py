from liger_dist.cli import main

main()
