//! Posts rows to a webhook, a batch at a time.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use hmac::{Hmac, KeyInit, Mac};
use nuthatch_nest::Webhook;
use reqwest::{Client, Url};
use serde_json::json;
use sha2::Sha256;

const DEADLINE: Duration = Duration::from_secs(30);

/// A batch ends before it passes this size, unless its first row does.
const BATCH_BYTES: usize = 1 << 20;

/// After this long no further batch is begun, so that the position is saved and others get a turn.
const TURN: Duration = Duration::from_secs(1);

pub struct Receiver {
    url: Url,
    secret: Option<String>,
    batch_max: usize,
    /// A body up to its first row.
    opening: String,
    /// It is made on first use, because loading certificates is slow.
    client: OnceLock<Option<Client>>,
}

pub struct Delivery {
    /// How many of the first rows the receiver has accepted.
    pub rows: usize,
    pub failure: Option<String>,
}

/// The host that a URL's requests go to, with the port unless it is the scheme's own.
pub fn host(url: &str) -> Result<String, String> {
    let url = parse(url)?;
    let host = url.host_str().ok_or("its url has no host")?;
    Ok(url.port().map_or_else(|| host.to_owned(), |port| format!("{host}:{port}")))
}

fn parse(url: &str) -> Result<Url, String> {
    Url::parse(url).map_err(|cause| format!("its url is not valid: {cause}"))
}

impl Receiver {
    pub fn new(webhook: &Webhook, tenant: &str, alias: &str) -> Result<Self, String> {
        let [tenant, alias, name, table] =
            [tenant, alias, webhook.name.as_str(), webhook.source.table.as_str()].map(|text| json!(text));
        Ok(Self {
            url: parse(&webhook.url)?,
            secret: webhook.secret.clone(),
            batch_max: webhook.batch_max as usize,
            opening: format!(r#"{{"tenant":{tenant},"alias":{alias},"webhook":{name},"table":{table},"rows":["#),
            client: OnceLock::new(),
        })
    }

    /// Posts JSON objects in order, until one batch is not accepted or the turn is over.
    pub async fn deliver(&self, rows: &[String]) -> Delivery {
        let (began, mut sent) = (Instant::now(), 0);
        while sent < rows.len() && (sent == 0 || began.elapsed() < TURN) {
            let batch = first_batch(&rows[sent..], self.batch_max);
            if let Err(failure) = self.post(format!("{}{}]}}", self.opening, batch.join(","))).await {
                return Delivery { rows: sent, failure: Some(failure) };
            }
            sent += batch.len();
        }
        Delivery { rows: sent, failure: None }
    }

    /// Neither the reply's body nor the client's own words are passed on: both may repeat the URL.
    async fn post(&self, body: String) -> Result<(), String> {
        let client = self.client.get_or_init(|| self.connect()).as_ref().ok_or("could not make an HTTP client")?;
        let mut request = client.post(self.url.clone()).header("content-type", "application/json");
        if let Some(secret) = &self.secret {
            request = request.header("x-nuthatch-signature", signature(secret, &body));
        }
        match request.body(body).send().await.map(|response| response.status().as_u16()) {
            Ok(200..300) => Ok(()),
            Ok(status @ 300..400) => Err(format!("HTTP {status}: it redirects, and redirects are not followed")),
            Ok(status) => Err(format!("HTTP {status}")),
            Err(cause) if cause.is_timeout() => Err(format!("no reply within {DEADLINE:?}")),
            Err(cause) if cause.is_connect() => Err("could not connect, or its certificate is not valid".to_owned()),
            Err(_) => Err("the connection was lost".to_owned()),
        }
    }

    fn connect(&self) -> Option<Client> {
        // A redirect would lead to a host that nobody has approved.
        let mut client = Client::builder()
            .user_agent(concat!("nuthatch/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .timeout(DEADLINE);
        if self.url.scheme() == "http" {
            client = client.tls_certs_only([]);
        }
        client.build().ok()
    }
}

fn first_batch(rows: &[String], most: usize) -> &[String] {
    let mut bytes = 0;
    let fitting = rows.iter().take(most).take_while(|row| {
        bytes += row.len();
        bytes <= BATCH_BYTES
    });
    &rows[..fitting.count().max(1)]
}

fn signature(secret: &str, body: &str) -> String {
    let mut mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).expect("a key can have any length");
    mac.update(body.as_bytes());
    format!("sha256={}", const_hex::encode(&mac.finalize().into_bytes()[..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_is_that_of_rfc_4231() {
        let expected = "sha256=5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843";
        assert_eq!(signature("Jefe", "what do ya want for nothing?"), expected);
    }

    #[test]
    fn the_host_is_the_one_that_is_contacted() {
        assert_eq!(host("https://a.example:key@B.example:443/${X}").unwrap(), "b.example");
        assert_eq!(host("http://b.example:443/").unwrap(), "b.example:443");
    }

    #[test]
    fn a_batch_ends_at_its_count_or_its_size() {
        let rows = ["x".repeat(2 * BATCH_BYTES), "y".to_owned(), "z".to_owned(), "w".to_owned()];
        assert_eq!((first_batch(&rows, 2).len(), first_batch(&rows[1..], 2).len()), (1, 2));
    }
}
