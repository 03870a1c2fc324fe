"""The race against other engines, and the models and inputs that it shares with the tests."""
