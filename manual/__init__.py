"""What makes the manual: its tables from the code, and the site from its Markdown."""
