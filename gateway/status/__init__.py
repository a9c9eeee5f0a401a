"""What the server tells an operator of itself: `/status`, and the page that shows it."""
