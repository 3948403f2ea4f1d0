from gpt2_engine.cli import main

main()
