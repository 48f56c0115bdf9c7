SELECT address AS pair, count(*) AS swaps,
    sum(amount0In + amount0Out) AS volume0, sum(amount1In + amount1Out) AS volume1
FROM pair__swap
GROUP BY address
