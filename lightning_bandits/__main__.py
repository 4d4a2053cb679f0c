from lightning_bandits.cli import main

main()
