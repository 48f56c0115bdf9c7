// Reads a mount through node-postgres, and prints the report that `tests/e2e/clients.rs` describes.
const { Client } = require("pg");

function show(value) {
  if (typeof value === "boolean") return value ? "t" : "f";
  if (value instanceof Date) return value.toISOString().replace("T", " ").replace(".000Z", "+00");
  return Array.isArray(value) ? JSON.stringify(value) : value;
}

async function main() {
  const client = new Client();
  await client.connect();
  const print = async (text, values, name) => {
    const { rows } = await client.query({ text, values, name, rowMode: "array" });
    for (const row of rows) console.log(row.map(show).join("|"));
  };
  await print("CALL nuthatch.wait($1, timeout => '60 s')", ["n"]);

  // The driver has no catalog calls. The tools that are built on it ask the information schema.
  await print("SELECT table_name FROM information_schema.tables WHERE table_schema = $1 ORDER BY 1", ["n"]);
  await print(
    `SELECT column_name, data_type FROM information_schema.columns
    WHERE table_schema = $1 AND table_name = $2 ORDER BY ordinal_position`,
    ["n", "c__all"],
  );
  await print("SELECT * FROM n.c__all ORDER BY _seq LIMIT 1");

  for (let block = 1; block <= 12; block++) {
    await print(
      "SELECT count(*) FROM n.c__all WHERE who = $1 AND high = $2 AND block_number <= $3",
      [process.env.ADDRESS, BigInt(process.env.AMOUNT), block],
      process.env.ROUTE === "pooled" ? undefined : "bound",
    );
  }
  await client.end();
}

main();
