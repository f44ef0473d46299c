"""What people read in the terminal. Users' text is never taken for markup."""
