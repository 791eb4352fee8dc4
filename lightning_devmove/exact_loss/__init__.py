"""`ExactLoss`: one big batch's gradient for any module whose step returns one loss."""
