//! An endpoint's URL, which holds secrets and is never printed.

use std::sync::LazyLock;

use regex::Regex;
use url::Url;

const MAX_MESSAGE_CHARS: usize = 400;

static VARIABLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\$\{([^}]*)\}").expect("the pattern is valid"));

#[derive(Clone)]
pub struct Access {
    pub(crate) url: Url,
    host: String,
    /// Longest first, so that a secret inside another does not break it up.
    secrets: Vec<String>,
}

impl Access {
    /// Replaces each `${NUTHATCH_…}` from the environment. An error never quotes the URL.
    pub fn parse(written: &str) -> Result<Self, String> {
        let mut secrets = Vec::new();
        let mut expanded = written.trim().to_owned();
        for variable in VARIABLE.captures_iter(written) {
            let name = &variable[1];
            if !name.starts_with("NUTHATCH_") {
                return Err("it names a variable that does not begin with NUTHATCH_".to_owned());
            }
            let value = std::env::var(name).map_err(|_| format!("{name:?} is not set in the server's environment"))?;
            expanded = expanded.replace(&variable[0], &value);
            secrets.push(value);
        }
        let url = Url::parse(&expanded).map_err(|cause| format!("it is not a URL: {cause}"))?;
        let Some(host) = url.host_str().filter(|_| ["http", "https", "ws", "wss"].contains(&url.scheme())) else {
            return Err("it does not begin with http://, https://, ws:// or wss://".to_owned());
        };
        let host = url.port().map_or(host.to_owned(), |port| format!("{host}:{port}"));

        let parts = url.path().split('/').chain(url.query().unwrap_or("").split(['&', '=']));
        for part in parts.filter(|part| part.len() >= 6).chain([url.username(), url.password().unwrap_or("")]) {
            secrets.push(percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned());
            secrets.push(part.to_owned());
        }
        secrets.extend([url.path(), url.query().unwrap_or("")].map(str::to_owned));
        secrets.retain(|secret| secret.len() > 1);
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        let mut access = Self { url, host: String::new(), secrets };
        access.host = access.scrub(&host);
        Ok(access)
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub(crate) fn is_socket(&self) -> bool {
        self.url.scheme().starts_with("ws")
    }

    /// Makes a provider's words fit for a log: one short line, without the secrets it may echo.
    pub(crate) fn scrub(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for secret in &self.secrets {
            let (haystack, needle) = (text.to_ascii_lowercase(), secret.to_ascii_lowercase());
            for (at, _) in haystack.rmatch_indices(&needle) {
                text.replace_range(at..at + needle.len(), "***");
            }
        }
        text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_MESSAGE_CHARS).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_echoed_key_is_hidden_in_any_form() {
        let access = Access::parse("https://user:p%40ss@node.example:8443/v2/SeCrEtKeY?token=abc%2Fdef").unwrap();
        assert_eq!(access.host(), "node.example:8443");
        assert_eq!(access.scrub("bad secretkey,\np@ss or abc/def"), "bad ***, *** or ***");
    }

    #[test]
    fn only_our_variables_are_read() {
        assert!(Access::parse("https://a.example/${HOME}").is_err_and(|e| e.contains("NUTHATCH_")));
        assert!(Access::parse("file:///etc/passwd").is_err_and(|e| !e.contains("passwd")));
    }
}
