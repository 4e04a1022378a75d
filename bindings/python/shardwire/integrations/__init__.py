"""Runs training frameworks on Shardwire. Each module imports only its own framework."""
