//! `[[webhooks]]`: where a table's final rows are to be posted. No error quotes a URL or a secret.

use nuthatch_model::{Block, MAX_BLOCK};
use serde::Deserialize;
use toml::Spanned;

use super::{Builder, Input, is_word};
use crate::Result;

const DEFAULT_BATCH: u32 = 50;
const MAX_BATCH: u32 = 10_000;

#[derive(Deserialize)]
pub(super) struct Section {
    name: Spanned<String>,
    table: Spanned<String>,
    url: Spanned<String>,
    #[serde(rename = "where")]
    predicate: Option<String>,
    batch_max: Option<Spanned<u32>>,
    finality: Option<Spanned<String>>,
    since: Option<Spanned<String>>,
    secret: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Webhook {
    /// Unique in the nest.
    pub name: String,
    pub source: Input,
    /// It begins with `http://` or `https://`, and is otherwise as the author wrote it.
    pub url: String,
    /// SQL that has not been checked.
    pub predicate: Option<String>,
    pub batch_max: u32,
    pub since: Since,
    pub secret: Option<String>,
}

/// From where on rows are posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Since {
    Registration,
    Block(Block),
}

impl Since {
    /// The last block whose rows are not posted, unless that depends on when the nest is mounted.
    pub fn after_block(self) -> Option<Block> {
        match self {
            Self::Registration => None,
            Self::Block(first) => Some(first - 1),
        }
    }
}

impl Builder<'_> {
    pub(super) fn webhooks(&self, sections: &[Section]) -> Result<Vec<Webhook>> {
        let mut webhooks: Vec<Webhook> = Vec::new();
        for section in sections {
            let name = section.name.get_ref();
            if !is_word(name, "_-. ") || webhooks.iter().any(|other| other.name == *name) {
                let remedy = "Use letters, digits, spaces, _, - and ., and each name once.";
                return Err(self.manifest.error(&section.name, "cannot name a webhook", remedy));
            }
            webhooks.push(self.webhook(section)?);
        }
        Ok(webhooks)
    }

    fn webhook(&self, section: &Section) -> Result<Webhook> {
        let (manifest, url) = (self.manifest, section.url.get_ref());
        let rest = url.strip_prefix("https://").or(url.strip_prefix("http://")).unwrap_or("");
        if rest.is_empty() || rest.starts_with('/') || rest.contains(|c: char| c.is_whitespace() || c.is_control()) {
            return Err(manifest.file.error(
                section.url.span(),
                "url is not an HTTP URL",
                "Begin it with https:// and a host.",
            ));
        }
        if let Some(finality) = section.finality.as_ref().filter(|finality| finality.get_ref() != "sealed") {
            let remedy = "Use \"sealed\": a row that was posted cannot be taken back.";
            return Err(manifest.error(finality, "is not a finality of webhooks", remedy).unsupported());
        }
        if let Some(batch) = section.batch_max.as_ref().filter(|batch| !(1..=MAX_BATCH).contains(batch.get_ref())) {
            return Err(manifest.error(batch, "cannot be batch_max", format!("Use 1 to {MAX_BATCH}.")));
        }
        let since = match section.since.as_ref().map(|since| (since, since.get_ref().as_str())) {
            None | Some((_, "registration")) => Since::Registration,
            Some((_, "genesis")) => Since::Block(0),
            Some((since, number)) => {
                let remedy = "Use \"registration\", \"genesis\" or a block number in quotes.";
                let block = number.parse::<Block>().ok().filter(|block| (0..=MAX_BLOCK).contains(block));
                Since::Block(block.ok_or_else(|| manifest.error(since, "is not a place to begin", remedy))?)
            }
        };
        Ok(Webhook {
            name: section.name.get_ref().clone(),
            source: self.table(&section.table)?,
            url: url.clone(),
            predicate: section.predicate.clone(),
            batch_max: section.batch_max.as_ref().map_or(DEFAULT_BATCH, |batch| *batch.get_ref()),
            since,
            secret: section.secret.clone(),
        })
    }
}
