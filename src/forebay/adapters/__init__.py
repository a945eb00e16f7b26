"""What a request can add to the base model. So far that is soft prompts, and this package reads their files."""
