-- A document arrives after the event that names it. Until then, name and image are NULL.
CREATE VIEW tokens AS
SELECT id, uri, document ->> 'name' AS name, document ->> 'image' AS image
FROM uris
LEFT JOIN metadata ON cid = nuthatch.ipfs_cid(uri);
