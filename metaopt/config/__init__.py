"""What a user wrote: experiments, recipes and their settings."""
