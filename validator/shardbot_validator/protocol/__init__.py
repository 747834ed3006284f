"""All that crosses between the bot and a tree. Standard library only: the bot never imports torch."""
