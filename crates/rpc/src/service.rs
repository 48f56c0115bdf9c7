//! A web service that is not a node, such as an IPFS gateway or a block explorer. Its URL is kept
//! as secret as an endpoint's, and its redirects are not followed either.

use std::time::Duration;

pub use reqwest::Method;

use crate::Access;
use crate::transport::{self, Transport};

pub struct Service {
    access: Access,
    client: reqwest::Client,
    accept: &'static str,
    max_bytes: usize,
}

pub struct ServiceReply {
    pub status: u16,
    pub body: Vec<u8>,
}

impl Service {
    /// Every reply is asked for as the media type `accept`, and may have at most `max_bytes`.
    pub fn new(url: &str, accept: &'static str, max_bytes: usize) -> Result<Self, String> {
        let access = Access::parse(url)?;
        let Transport::Http(client, _) = Transport::new(&access)? else {
            return Err("it does not begin with http:// or https://".to_owned());
        };
        Ok(Self { access, client, accept, max_bytes })
    }

    pub fn path_ends_with(&self, suffix: &str) -> bool {
        self.access.url.path().trim_end_matches('/').ends_with(suffix)
    }

    /// Adds `path` and `query` to those of the service's URL. An error is fit for a log.
    pub async fn send(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        deadline: Duration,
    ) -> Result<ServiceReply, String> {
        let mut url = self.access.url.clone();
        if !path.is_empty() {
            url.set_path(&format!("{}/{}", self.access.url.path().trim_end_matches('/'), path.join("/")));
        }
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        let request = self.client.request(method, url).header("accept", self.accept);
        match tokio::time::timeout(deadline, transport::perform(request, self.max_bytes, None)).await {
            Ok(Ok(response)) if (300..400).contains(&response.status) => {
                Err(self.describe(&format!("HTTP {}: it redirects, and redirects are not followed", response.status)))
            }
            Ok(Ok(response)) => Ok(ServiceReply { status: response.status, body: response.body }),
            Ok(Err(refusal)) => Err(self.describe(&refusal.text)),
            Err(_) => Err(self.describe(&format!("no reply within {deadline:?}"))),
        }
    }

    /// The host, then the words as one short line without the secrets that they may echo.
    pub fn describe(&self, words: &str) -> String {
        format!("{}: {}", self.access.host(), self.access.scrub(words).trim_end())
    }
}

impl ServiceReply {
    /// The status and the start of the body, for [`Service::describe`].
    pub fn words(&self) -> String {
        let text = String::from_utf8_lossy(&self.body[..self.body.len().min(16 << 10)]);
        let is_prose = !text.trim().is_empty() && !text.trim_start().starts_with('<');
        if is_prose { format!("HTTP {}: {}", self.status, text.trim()) } else { format!("HTTP {}", self.status) }
    }
}
