SELECT DISTINCT ON (id) id, value AS uri
FROM nft__u_r_i
ORDER BY id, _seq DESC
