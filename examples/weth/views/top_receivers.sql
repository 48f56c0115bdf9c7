CREATE VIEW top_receivers AS
SELECT dst AS receiver, count(*) AS transfers, round(sum(wad) / 1e18, 4) AS ether
FROM weth__transfer
GROUP BY 1
ORDER BY ether DESC;
