from shardbot_validator.server.forking import serve

serve()
