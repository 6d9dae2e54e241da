"""Tables among several workers: rows that are spread over them, and copies that stay equal.

A step takes three rounds of messages, however many tables it has: `orders` go to the owners, rows
or their sums come back (`lookup`), and gradients go to the owners when `backward()` ends
(`gradients`).
"""
