from shardbot.cli import main

main(prog_name="shardbot")
