"""`perdure update`: one more task for a model in service, in a folder that counts only once it is whole."""
