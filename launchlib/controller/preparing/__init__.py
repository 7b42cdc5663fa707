"""All that comes before an attempt's ranks: asking the hosts, and checking them."""
