"""From a loss function and some arrays to a tuned run. Nothing else imports this layer."""
