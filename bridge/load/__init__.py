"""An engine file as an ordinary MODEL."""
