//! Writes common entities into a package. Events are recognised by signature, so the names of their
//! parameters do not matter.

use crate::{Error, Matcher, Nest, Package, Recipe, Result, Source, entities};

const ZERO: &str = "'0x0000000000000000000000000000000000000000'";

pub const NAMES: [&str; 7] =
    ["balances", "total_supply", "holder_count", "reserves", "mint_burn_daily", "erc721_owners", "erc1155_owners"];

/// The package with a recipe added for one contract or template, or with none for each that it fits.
pub fn add(package: &Package, recipe: &str, contract: Option<&str>) -> Result<Package> {
    if !NAMES.contains(&recipe) {
        return Err(Error::new(
            entities::FILE,
            format!("there is no recipe {recipe:?}"),
            format!("Use one of: {}.", NAMES.join(", ")),
        ));
    }
    let nest = Nest::load(package)?;
    let mut prefixes: Vec<_> = nest.tables.iter().filter_map(|table| Some(table.name.rsplit_once("__")?.0)).collect();
    prefixes.dedup();
    prefixes.retain(|prefix| contract.is_none_or(|contract| contract.eq_ignore_ascii_case(prefix)));
    let written: Vec<_> = prefixes
        .into_iter()
        .filter_map(|prefix| Some((prefix, Contract { nest: &nest, prefix }.write(recipe)?)))
        .collect();
    if written.is_empty() {
        let problem = format!(
            "{} the events that {recipe} needs",
            contract.map_or("no contract has".to_owned(), |name| format!("{name:?} does not have"))
        );
        return Err(Error::new(
            "nuthatch.toml",
            problem,
            "docs/entities.md lists each recipe's events. mint_burn_daily needs timestamps too.",
        ));
    }
    let mut manifest = package.text(entities::FILE)?;
    let mut manifest =
        manifest.take().map_or((entities::FILE.to_owned(), String::new()), |file| (file.path, file.content));
    let mut files: std::collections::BTreeMap<_, _> =
        package.files().map(|(path, content)| (path.to_owned(), content.to_vec())).collect();
    for (prefix, (sql, key)) in written {
        let name = crate::names::fit(&format!("{prefix}_{recipe}"));
        if nest.entities.iter().all(|entity| entity.name != name) {
            manifest.1 += &format!("\n[[entities]]\nname = {name:?}\nkey = {key:?}\ndialect = \"postgres\"\n");
            files.insert(format!("entities/{name}.sql"), format!("{sql}\n").into_bytes());
        }
    }
    files.insert(manifest.0, manifest.1.into_bytes());
    Package::from_files(files)
}

/// Adds the recipes that fit a token. They are right only if its whole history is indexed.
pub fn add_fitting(package: Package) -> Package {
    let fitting = ["balances", "total_supply", "holder_count", "reserves", "erc721_owners", "erc1155_owners"];
    fitting.into_iter().fold(package, |package, recipe| add(&package, recipe, None).unwrap_or(package))
}

struct Contract<'n> {
    nest: &'n Nest,
    prefix: &'n str,
}

/// An event's table and the columns of its parameters, quoted.
struct Found<'n> {
    table: String,
    params: Vec<String>,
    matcher: &'n Matcher,
}

impl Contract<'_> {
    /// The SQL and the key.
    fn write(&self, recipe: &str) -> Option<(String, Vec<&'static str>)> {
        let (sql, key, is_shared) = match recipe {
            "reserves" => {
                let sync = ["Sync(uint112,uint112)", "Sync(uint256,uint256)"]
                    .iter()
                    .find_map(|signature| self.event(signature))?;
                let Found { table, params: p, .. } = sync;
                let columns = format!("address, {} AS reserve0, {} AS reserve1", p[0], p[1]);
                (
                    format!("SELECT DISTINCT ON (address) {columns}\nFROM {table}\nORDER BY address, _seq DESC"),
                    vec!["address"],
                    false,
                )
            }
            "erc721_owners" => {
                let transfer = self
                    .event("Transfer(address,address,uint256)")
                    .filter(|found| found.matcher.event.params[2].indexed)?;
                let Found { table, params: p, .. } = &transfer;
                let latest = format!(
                    "SELECT DISTINCT ON (address, {0}) address, {0} AS token_id, {1} AS owner\n    FROM {table}\n    ORDER BY address, {0}, _seq DESC",
                    p[2], p[1]
                );
                (
                    format!("SELECT @token_id, owner FROM (\n    {latest}\n) AS latest\nWHERE owner <> {ZERO}"),
                    vec!["token_id"],
                    transfer.is_shared(),
                )
            }
            "erc1155_owners" => {
                let single = self.event("TransferSingle(address,address,address,uint256,uint256)")?;
                let batch = self.event("TransferBatch(address,address,address,uint256[],uint256[])")?;
                let ([_, from, to, ids, amounts], s) = (&batch.params[..], &single.params) else { return None };
                let arrays = format!(
                    "ROWS FROM (jsonb_array_elements_text(b.{ids}), jsonb_array_elements_text(b.{amounts})) AS e (id, amount)"
                );
                let moves = [
                    format!(
                        "SELECT address, {} AS sender, {} AS receiver, {} AS token_id, {} AS amount FROM {}",
                        s[1], s[2], s[3], s[4], single.table
                    ),
                    format!(
                        "SELECT address, b.{from}, b.{to}, e.id::numeric, e.amount::numeric FROM {} AS b,\n        {arrays}",
                        batch.table
                    ),
                ];
                (
                    format!("{}{}", with(&moves), net("token_id, ", "owner")),
                    vec!["token_id", "owner"],
                    single.is_shared(),
                )
            }
            _ => self.fungible(recipe)?,
        };
        // A table of several contracts keeps them apart by address.
        let sql = if is_shared {
            sql.replace('@', "address, ").replace(ONE_GROUP, "\nGROUP BY address")
        } else {
            sql.replace('@', "").replace(ONE_GROUP, "")
        };
        let own = key.into_iter().filter(|column| !is_shared || !["total_supply", "holders"].contains(column));
        Some((sql, is_shared.then_some("address").into_iter().chain(own).collect()))
    }

    fn fungible(&self, recipe: &str) -> Option<(String, Vec<&'static str>, bool)> {
        let transfer =
            self.event("Transfer(address,address,uint256)").filter(|found| !found.matcher.event.params[2].indexed)?;
        let (p, is_daily) = (&transfer.params, recipe == "mint_burn_daily");
        let time = if is_daily { "block_time, " } else { "" };
        let mut moves = vec![format!(
            "SELECT address, {time}{} AS sender, {} AS receiver, {} AS amount FROM {}",
            p[0], p[1], p[2], transfer.table
        )];
        if let (Some(mint), Some(burn)) =
            (self.event("Deposit(address,uint256)"), self.event("Withdrawal(address,uint256)"))
        {
            // WETH9 mints and burns without a transfer. Others emit both.
            let minting =
                format!("SELECT DISTINCT address FROM {} WHERE {} = {ZERO} AND {} > 0", transfer.table, p[0], p[2]);
            let unless = format!("WHERE NOT EXISTS (SELECT FROM ({minting}) AS m WHERE m.address = w.address)");
            for (event, sides) in [(mint, format!("{ZERO}, holder")), (burn, format!("holder, {ZERO}"))] {
                let (table, holder, amount) = (event.table, &event.params[0], &event.params[1]);
                // The condition keeps the rows that it is given, so they are summed first where they can be.
                let rows = match is_daily {
                    true => format!("{time}{holder} AS holder, {amount} AS amount FROM {table}"),
                    false => format!("{holder} AS holder, sum({amount}) AS amount FROM {table} GROUP BY 1, 2"),
                };
                moves.push(format!(
                    "SELECT address, {time}{sides}, amount\n    FROM (SELECT address, {rows}) AS w\n    {unless}"
                ));
            }
        }
        let [mints, burns] = ["sender", "receiver"].map(|side| format!("FILTER (WHERE {side} = {ZERO})"));
        let [minted, burned] = [&mints, &burns].map(|filter| format!("coalesce(sum(amount) {filter}, 0)"));
        let (select, key) = match recipe {
            "balances" => (net("", "addr"), "addr"),
            "holder_count" => (
                format!("SELECT @count(*) AS holders FROM (\n{}\n) AS balances{ONE_GROUP}", net("", "addr")),
                "holders",
            ),
            "total_supply" => {
                (format!("SELECT @{minted}\n    - {burned} AS total_supply\nFROM moves{ONE_GROUP}"), "total_supply")
            }
            _ if !self.nest.feeds().any(|feed| feed.layout.field("block_timestamp").is_some()) => return None,
            _ => {
                let totals = format!(
                    "{minted} AS minted,\n    {burned} AS burned,\n    count(*) {mints} AS mint_events,\n    count(*) {burns} AS burn_events"
                );
                (
                    format!(
                        "SELECT @block_time::date AS day,\n    {totals}\nFROM moves\nWHERE {ZERO} IN (sender, receiver)\nGROUP BY @day"
                    ),
                    "day",
                )
            }
        };
        Some((with(&moves) + &select, vec![key], transfer.is_shared()))
    }

    fn event(&self, signature: &str) -> Option<Found<'_>> {
        let own = self
            .nest
            .tables
            .iter()
            .filter(|table| table.name.rsplit_once("__").is_some_and(|(prefix, _)| prefix == self.prefix));
        own.into_iter().find_map(|table| {
            let Recipe::Decoded(matcher) = &table.feed.recipe else { return None };
            let columns = table.feed.layout.columns.iter().skip_while(|column| column.name != "address").skip(1);
            let params = columns
                .take(matcher.event.params.len())
                .map(|column| format!("\"{}\"", column.name.replace('"', "\"\"")))
                .collect();
            (matcher.event.signature() == signature).then(|| Found {
                table: format!("\"{}\"", table.name),
                params,
                matcher,
            })
        })
    }
}

/// Ends a query that has one row for each contract. `@` stands where the contract's column would.
const ONE_GROUP: &str = "{by contract}";

impl Found<'_> {
    fn is_shared(&self) -> bool {
        !matches!(&self.matcher.source, Source::Contracts(contracts) if contracts.len() == 1)
    }
}

fn with(moves: &[String]) -> String {
    format!("WITH moves AS (\n    {}\n)\n", moves.join("\n    UNION ALL\n    "))
}

/// What each holder has received less what it has sent, apart for each value of some columns.
fn net(columns: &str, holder: &str) -> String {
    format!(
        "SELECT @{columns}{holder}, sum(amount) AS balance FROM (\n    SELECT @{columns}receiver AS {holder}, amount FROM moves\n    UNION ALL\n    \
        SELECT @{columns}sender, -amount FROM moves\n) AS entries\nWHERE {holder} <> {ZERO}\nGROUP BY @{columns}{holder}\nHAVING sum(amount) <> 0"
    )
}
