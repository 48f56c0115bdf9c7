-- What SQL translated from DuckDB's dialect calls, where Postgres's own function means something else.
-- With `lenient`, a value that cannot be converted gives NULL instead of an error.
-- Most are not STRICT, although they give NULL for NULL, so that the planner can inline them.

-- Only a procedural language can raise an error. The body names nothing that a search path could change.
CREATE FUNCTION nuthatch.duck_fail(input text, type text, lenient boolean) RETURNS text
IMMUTABLE STRICT PARALLEL SAFE LANGUAGE plpgsql AS $$
BEGIN
    IF lenient THEN
        RETURN NULL;
    END IF;
    RAISE invalid_text_representation USING
        MESSAGE = pg_catalog.format('could not convert "%s" to %s', pg_catalog.left(input, 100), type),
        HINT = 'Use TRY_CAST or TRY in the nest''s SQL to get NULL instead.';
END
$$;
COMMENT ON FUNCTION nuthatch.duck_fail IS 'Reports a failed conversion in SQL translated from DuckDB''s dialect';

CREATE FUNCTION nuthatch.duck_divide(a float8, b float8) RETURNS float8 IMMUTABLE PARALLEL SAFE
RETURN coalesce(a / nullif(b, 0), a * (b + 'Infinity'));
COMMENT ON FUNCTION nuthatch.duck_divide IS 'DuckDB''s /, which gives infinity or NaN for a zero divisor';

CREATE FUNCTION nuthatch.duck_round(x float8, places integer) RETURNS float8 IMMUTABLE STRICT PARALLEL SAFE
RETURN (
    SELECT CASE WHEN places >= 0 THEN whole / factor WHEN abs(x) < 'Infinity' THEN whole * factor ELSE 0 END
    FROM power(10::float8, abs(places)) AS factor,
        LATERAL (SELECT CASE WHEN places < 0 THEN x / factor ELSE x * factor END) AS s (scaled),
        LATERAL (SELECT trunc(scaled) + CASE WHEN abs(scaled - trunc(scaled)) >= 0.5 THEN sign(x) ELSE 0 END) AS w (whole)
);
COMMENT ON FUNCTION nuthatch.duck_round IS 'DuckDB''s round of a double, with halves away from zero';

-- Postgres's own cast keeps 15 digits. Scaling by a power of two is exact.
CREATE FUNCTION nuthatch.duck_whole(x float8, lenient boolean) RETURNS numeric IMMUTABLE STRICT PARALLEL SAFE
RETURN CASE
    WHEN abs(x) < 9e18 THEN x::bigint::numeric
    WHEN abs(x) < 'Infinity' THEN (
        SELECT (x / power(2::float8, shift))::bigint * trunc(power(2::numeric, shift))
        FROM CAST(ln(abs(x)) / ln(2::float8) - 58 AS integer) AS shift
    )
    ELSE nuthatch.duck_fail(x::text, 'an integer', lenient)::numeric
END;
COMMENT ON FUNCTION nuthatch.duck_whole IS 'The integer nearest to a double, with all its digits';

-- The bounds on digits and exponent keep the value within what numeric holds.
CREATE FUNCTION nuthatch.duck_number(input text, takes_radix boolean, lenient boolean) RETURNS numeric
IMMUTABLE STRICT PARALLEL SAFE
RETURN CASE
    WHEN length(input) <= 10000
        AND input COLLATE "C" ~ E'^\\s*[-+]?(\\d+(_\\d+)*(\\.(\\d+(_\\d+)*)?)?|\\.\\d+(_\\d+)*)([eE][-+]?0*\\d{1,3})?\\s*$'
        THEN replace(input, '_', '')::numeric
    WHEN takes_radix AND length(input) <= 10000
        AND input COLLATE "C" ~* E'^\\s*0(x[0-9a-f]+(_[0-9a-f]+)*|b[01]+(_[01]+)*)$' THEN (
        SELECT trunc(sum(
            (strpos('0123456789abcdef', digit) - 1)
            * power(CASE left(plain, 2) WHEN '0x' THEN 16 ELSE 2 END::numeric, length(plain) - 2 - place)
        ))
        FROM lower(translate(input, E'_ \t\n\r\f\x0b', '') COLLATE "C") AS plain,
            unnest(string_to_array(substr(plain, 3), NULL)) WITH ORDINALITY AS d (digit, place)
    )
    ELSE nuthatch.duck_fail(input, 'a number', lenient)::numeric
END;
COMMENT ON FUNCTION nuthatch.duck_number IS 'Reads a number as DuckDB does, with takes_radix also after 0x or 0b';

CREATE FUNCTION nuthatch.duck_double(input text, lenient boolean) RETURNS float8 IMMUTABLE STRICT PARALLEL SAFE
RETURN CASE
    WHEN input COLLATE "C" ~* E'^\\s*[-+]?(inf|infinity|nan)\\s*$' THEN input::float8
    ELSE (
        SELECT CASE
            WHEN abs(n) > 1.7976931348623158e308 THEN sign(n)::float8 * 'Infinity'
            WHEN abs(n) < 2.5e-324 THEN 0
            ELSE n::float8
        END
        FROM nuthatch.duck_number(input, false, lenient) AS n
    )
END;
COMMENT ON FUNCTION nuthatch.duck_double IS 'Reads a double as DuckDB does';

CREATE FUNCTION nuthatch.duck_boolean(input text, lenient boolean) RETURNS boolean IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN lower(input COLLATE "C") IN ('true', 't', 'yes', 'y', '1') THEN true
    WHEN lower(input COLLATE "C") IN ('false', 'f', 'no', 'n', '0') THEN false
    ELSE nuthatch.duck_fail(input, 'a boolean', lenient)::boolean
END;
COMMENT ON FUNCTION nuthatch.duck_boolean IS 'Reads a boolean as DuckDB does';

CREATE FUNCTION nuthatch.duck_substr(input text, start integer, count integer) RETURNS text IMMUTABLE PARALLEL SAFE
RETURN substr(input, CASE WHEN start < 0 THEN length(input) + start + 1 ELSE start END + least(count, 0), abs(count));
COMMENT ON FUNCTION nuthatch.duck_substr IS 'DuckDB''s substr, in which a negative start or count goes backwards';

CREATE FUNCTION nuthatch.duck_split(input text, separator text) RETURNS text[] IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN input = '' OR (separator IS NULL AND input IS NOT NULL) THEN ARRAY[input]
    ELSE string_to_array(input, nullif(separator, ''))
END;
COMMENT ON FUNCTION nuthatch.duck_split IS 'DuckDB''s string_split';

CREATE FUNCTION nuthatch.duck_split_part(input text, separator text, place integer) RETURNS text
IMMUTABLE STRICT PARALLEL SAFE
RETURN (
    SELECT coalesce(parts[CASE WHEN place < 0 THEN cardinality(parts) + place + 1 ELSE place END], '')
    FROM nuthatch.duck_split(input, separator) AS parts
);
COMMENT ON FUNCTION nuthatch.duck_split_part IS 'DuckDB''s split_part';

-- Text cannot hold NUL, so it is U+10FE00 here, as it is in the columns of string parameters.
CREATE FUNCTION nuthatch.duck_chr(code integer) RETURNS text IMMUTABLE PARALLEL SAFE
RETURN chr(CASE code WHEN 0 THEN 1113600 ELSE code END);
COMMENT ON FUNCTION nuthatch.duck_chr IS 'DuckDB''s chr, with U+10FE00 for NUL';

CREATE FUNCTION nuthatch.duck_unhex(input text, lenient boolean) RETURNS bytea IMMUTABLE PARALLEL SAFE
RETURN decode(CASE
    WHEN input COLLATE "C" ~ '^[0-9a-fA-F]*$' THEN repeat('0', length(input) % 2) || input
    ELSE nuthatch.duck_fail(input, 'bytes', lenient)
END, 'hex');
COMMENT ON FUNCTION nuthatch.duck_unhex IS 'DuckDB''s unhex, which pads an odd number of digits';

-- The pattern is well-formed UTF-8, in hex.
CREATE FUNCTION nuthatch.duck_decode(input bytea, lenient boolean) RETURNS text IMMUTABLE STRICT PARALLEL SAFE
RETURN CASE
    WHEN encode(input, 'hex') COLLATE "C" ~ (
        '^(?:[0-7].|(?:c[2-9a-f]|d.|e0[ab].|ed[89].|e[1-9abcef][89ab].|(?:f0[9ab].|f[1-3][89ab].|f48.)[89ab].)[89ab].)*$'
    ) THEN convert_from(
        decode(replace(regexp_replace(encode(input, 'hex'), '..', E'\\& ', 'g'), '00 ', 'f48fb880'), 'hex'), 'UTF8'
    )
    ELSE nuthatch.duck_fail(encode(input, 'hex'), 'UTF-8', lenient)
END;
COMMENT ON FUNCTION nuthatch.duck_decode IS 'DuckDB''s decode of UTF-8, with U+10FE00 for NUL';

-- Postgres 15 cannot test JSON without raising an error, and catching one is not safe in parallel.
-- So strings become \x01 and other values \x02, and then arrays and objects collapse from the inside.
CREATE FUNCTION nuthatch.duck_is_json(input text) RETURNS boolean IMMUTABLE STRICT PARALLEL SAFE
RETURN input COLLATE "C" !~ E'[\x01\x02]' AND EXISTS (
    WITH RECURSIVE step (rest, depth) AS (
        SELECT translate(regexp_replace(regexp_replace(input COLLATE "C",
            E'"(?:[^"\\\\\x01-\x1f]|\\\\["\\\\/bfnrt]|\\\\u(?:[0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7]'
            || E'|[dD][89abAB][0-9a-fA-F]{2}\\\\u[dD][c-fC-F])[0-9a-fA-F]{2})*"', E'\x01', 'g'),
            E'true|false|null|-?(?:0|[1-9]\\d*)(?:\\.\\d+)?(?:[eE][-+]?\\d{1,3})?', E'\x02', 'g'), E' \t\n\r', ''), 0
        UNION ALL
        SELECT collapsed, depth + 1
        FROM step, regexp_replace(rest,
            E'\\[(?:[\x01\x02](?:,[\x01\x02])*)?\\]|\\{(?:\x01:[\x01\x02](?:,\x01:[\x01\x02])*)?\\}', E'\x02', 'g'
        ) AS collapsed
        WHERE collapsed <> rest AND depth < 100
    )
    SELECT FROM step WHERE rest IN (E'\x01', E'\x02')
);
COMMENT ON FUNCTION nuthatch.duck_is_json IS 'Whether text is JSON of at most 100 levels';

-- DuckDB allows a comma after the last item, and an escaped NUL.
CREATE FUNCTION nuthatch.duck_json(input text, lenient boolean) RETURNS jsonb IMMUTABLE STRICT PARALLEL SAFE
RETURN (
    SELECT CASE WHEN NOT lenient OR nuthatch.duck_is_json(mended) THEN mended::jsonb END
    FROM regexp_replace(
        regexp_replace(input COLLATE "C", E'("(?:[^"\\\\]|\\\\.)*"|[[{]\\s*,)|,\\s*([]}])', E'\\1\\2', 'g'),
        E'(?<!\\\\)((?:\\\\\\\\)*)\\\\u0000', E'\\1\\\\udbff\\\\ude00', 'g'
    ) AS mended
);
COMMENT ON FUNCTION nuthatch.duck_json IS 'Reads JSON as DuckDB does';

CREATE FUNCTION nuthatch.duck_list(input jsonb) RETURNS jsonb IMMUTABLE PARALLEL SAFE
RETURN CASE WHEN jsonb_typeof(input) = 'array' THEN input END;
COMMENT ON FUNCTION nuthatch.duck_list IS 'A JSON array, or NULL for any other value';

CREATE FUNCTION nuthatch.duck_length(input jsonb) RETURNS integer IMMUTABLE STRICT PARALLEL SAFE
RETURN coalesce(jsonb_array_length(nuthatch.duck_list(input)), 0);
COMMENT ON FUNCTION nuthatch.duck_length IS 'The length of a JSON array, or 0 for any other value';

CREATE FUNCTION nuthatch.duck_element(list jsonb, place integer) RETURNS jsonb IMMUTABLE PARALLEL SAFE
RETURN list -> CASE WHEN place > 0 THEN place - 1 WHEN place < 0 THEN place END;
COMMENT ON FUNCTION nuthatch.duck_element IS 'An element of a JSON array, counted from 1 or back from -1';

CREATE FUNCTION nuthatch.duck_text(input jsonb) RETURNS text IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN jsonb_typeof(input) IN ('array', 'object')
        THEN regexp_replace(input::text, E'("(?:[^"\\\\]|\\\\.)*")| ', E'\\1', 'g')
    ELSE input #>> '{}'
END;
COMMENT ON FUNCTION nuthatch.duck_text IS 'The content of a JSON string, or any other value without spaces';

CREATE FUNCTION nuthatch.duck_scalar(input jsonb, kind text) RETURNS text IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN jsonb_typeof(input) = 'boolean' THEN (input = 'true')::integer::text
    WHEN jsonb_typeof(input) <> 'number' THEN input #>> '{}'
    WHEN kind = 'boolean' THEN (input <> '0')::text
    WHEN kind = 'integer' AND abs(input::text::numeric % 2) = 0.5 THEN trunc(input::text::numeric)::text
    ELSE input::text
END;
COMMENT ON FUNCTION nuthatch.duck_scalar IS 'A JSON value as the text from which from_json reads a boolean, integer or number';

-- A function of any type cannot have a standard body, but these name nothing.
CREATE FUNCTION nuthatch.duck_keep(anyelement, anyelement) RETURNS anyelement
IMMUTABLE STRICT PARALLEL SAFE LANGUAGE sql AS 'SELECT $1';
COMMENT ON FUNCTION nuthatch.duck_keep IS 'The step of duck_first';
CREATE AGGREGATE nuthatch.duck_first(anyelement) (SFUNC = nuthatch.duck_keep, STYPE = anyelement, PARALLEL = SAFE);
COMMENT ON AGGREGATE nuthatch.duck_first(anyelement) IS 'The first value that is not NULL, for arg_max and arg_min';

CREATE FUNCTION nuthatch.duck_take(anyelement, anyelement) RETURNS anyelement
IMMUTABLE PARALLEL SAFE LANGUAGE sql AS 'SELECT $2';
COMMENT ON FUNCTION nuthatch.duck_take IS 'The step of duck_last';
CREATE AGGREGATE nuthatch.duck_last(anyelement) (SFUNC = nuthatch.duck_take, STYPE = anyelement, PARALLEL = SAFE);
COMMENT ON AGGREGATE nuthatch.duck_last(anyelement) IS 'The last value, even if it is NULL';

GRANT EXECUTE ON ROUTINE
    nuthatch.duck_fail, nuthatch.duck_divide, nuthatch.duck_round, nuthatch.duck_whole, nuthatch.duck_number,
    nuthatch.duck_double, nuthatch.duck_boolean, nuthatch.duck_substr, nuthatch.duck_split, nuthatch.duck_split_part,
    nuthatch.duck_chr, nuthatch.duck_unhex, nuthatch.duck_decode, nuthatch.duck_is_json, nuthatch.duck_json,
    nuthatch.duck_list, nuthatch.duck_length, nuthatch.duck_element, nuthatch.duck_text, nuthatch.duck_scalar,
    nuthatch.duck_keep, nuthatch.duck_first, nuthatch.duck_take, nuthatch.duck_last
TO PUBLIC;
