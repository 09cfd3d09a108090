"""What the load tester and programs both know of other people's servers."""
