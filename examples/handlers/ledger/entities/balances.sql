SELECT account, sum(amount) AS balance FROM ledger GROUP BY account
