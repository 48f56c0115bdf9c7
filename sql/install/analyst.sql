
-- Division rounds, and so does a negative power. A product with a literal such as 1e-18 is exact.
CREATE FUNCTION nuthatch.scale(amount numeric, decimals integer) RETURNS numeric
IMMUTABLE STRICT PARALLEL SAFE LANGUAGE sql
RETURN trim_scale(amount * ('1e' || (-decimals)::text)::numeric);
COMMENT ON FUNCTION nuthatch.scale IS 'An amount in whole tokens: amount / 10^decimals, without rounding';

CREATE FUNCTION nuthatch.checksum(address text) RETURNS text
IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'checksum_wrapper';
COMMENT ON FUNCTION nuthatch.checksum IS 'An address in the mixed case of EIP-55, for display';

CREATE FUNCTION nuthatch.hex_to_numeric(hex text) RETURNS numeric
IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'hex_to_numeric_wrapper';
COMMENT ON FUNCTION nuthatch.hex_to_numeric IS 'The unsigned value of 1 to 64 hex digits, with or without 0x';

CREATE FUNCTION nuthatch.keccak(bytes bytea) RETURNS text
IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'keccak_wrapper';
COMMENT ON FUNCTION nuthatch.keccak(bytea) IS 'The Keccak-256 hash of bytes, as 0x and lower-case hex';

-- Through string_bytes, so that a stored string hashes as it did on the chain.
CREATE FUNCTION nuthatch.keccak(string text) RETURNS text
IMMUTABLE STRICT PARALLEL SAFE LANGUAGE sql
RETURN nuthatch.keccak(nuthatch.string_bytes(string));
COMMENT ON FUNCTION nuthatch.keccak(text) IS 'The Keccak-256 hash of a string''s characters. Hex is not decoded first';

GRANT EXECUTE ON FUNCTION
    nuthatch.scale, nuthatch.checksum, nuthatch.hex_to_numeric, nuthatch.keccak(bytea), nuthatch.keccak(text)
TO PUBLIC;
