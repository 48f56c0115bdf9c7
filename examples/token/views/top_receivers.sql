CREATE VIEW top_receivers AS
SELECT "to" AS receiver, count(*) AS transfers, sum(value) AS received
FROM token__transfer
GROUP BY 1
ORDER BY received DESC;
