from ckpteval.cli import main

main()
