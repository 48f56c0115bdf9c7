//! A client for each bucket, set up from the process's `AWS_*` variables and nothing else.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::local::LocalFileSystem;
use object_store::{BackoffConfig, ClientConfigKey, ObjectStore, RetryConfig};

use crate::{Error, Result};

const MAX_MESSAGE_BYTES: usize = 400;

static CLIENTS: Mutex<BTreeMap<String, Arc<dyn ObjectStore>>> = Mutex::new(BTreeMap::new());

/// With no bucket, it is the local file system.
pub(crate) fn client(bucket: Option<&str>) -> Result<Arc<dyn ObjectStore>> {
    let Some(bucket) = bucket else { return Ok(Arc::new(LocalFileSystem::new().with_fsync(true))) };
    let mut clients = CLIENTS.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    if let Some(client) = clients.get(bucket) {
        return Ok(client.clone());
    }
    let retry =
        RetryConfig { backoff: BackoffConfig::default(), max_retries: 4, retry_timeout: Duration::from_secs(30) };
    // The deadline that counts is the folder's, which covers the retries too.
    let builder = configuration()?.with_config(Key::Client(ClientConfigKey::Timeout), "86400s");
    let built = builder.with_bucket_name(bucket).with_retry(retry).build();
    let client: Arc<dyn ObjectStore> = Arc::new(built.map_err(|cause| Error::Invalid(describe(&cause)))?);
    clients.insert(bucket.to_owned(), client.clone());
    Ok(client)
}

pub(crate) fn configuration() -> Result<AmazonS3Builder> {
    with_credentials(AmazonS3Builder::from_env())
}

/// Left without credentials, the library would ask the instance metadata service, and so lend the
/// machine's role to whoever may name a bucket.
fn with_credentials(builder: AmazonS3Builder) -> Result<AmazonS3Builder> {
    let sources: [&[Key]; 5] = [
        &[Key::AccessKeyId],
        &[Key::WebIdentityTokenFile, Key::RoleArn],
        &[Key::ContainerCredentialsRelativeUri],
        &[Key::ContainerCredentialsFullUri, Key::ContainerAuthorizationTokenFile],
        &[Key::MetadataEndpoint],
    ];
    if sources.iter().any(|keys| keys.iter().all(|key| builder.get_config_value(key).is_some())) {
        Ok(builder)
    } else if builder.get_config_value(&Key::SkipSignature).is_some_and(|skips| skips == "true") {
        Ok(builder.with_config(Key::AccessKeyId, "unused").with_config(Key::SecretAccessKey, "unused"))
    } else {
        let remedy = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY there, and restart it";
        Err(Error::Invalid(format!("the server's environment has no credentials for S3: {remedy}")))
    }
}

/// An error with its root cause. Of a reply it keeps only the code, as the rest may quote a token.
pub(crate) fn describe(error: &object_store::Error) -> String {
    let mut root: &dyn std::error::Error = error;
    while let Some(source) = root.source() {
        root = source;
    }
    let (whole, root) = (error.to_string(), root.to_string());
    let text = match whole.split_once('<') {
        Some((before, reply)) => {
            let code = reply.split_once("Code>").and_then(|(_, rest)| rest.split('<').next());
            format!("{before}{}", code.unwrap_or(""))
        }
        None if whole.contains(&root) => whole.clone(),
        None => format!("{root} ({whole})"),
    };
    text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)].replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No client is built here, so nothing is contacted.
    #[test]
    fn credentials_must_be_asked_for() {
        let with = |key, value: &str| with_credentials(AmazonS3Builder::new().with_config(key, value));
        assert!(with(Key::Region, "eu-west-1").is_err());
        assert!(with(Key::RoleArn, "half of a pair").is_err());
        assert!(with(Key::AccessKeyId, "id").is_ok());
        assert!(with(Key::SkipSignature, "true").unwrap().get_config_value(&Key::AccessKeyId).is_some());
    }

    #[test]
    fn a_reply_is_cut_to_its_code() {
        let source = "403: <?xml?><Error><Code>Expired</Code><Token>secret</Token></Error>".into();
        assert_eq!(describe(&object_store::Error::Generic { store: "S3", source }), "Generic S3 error: 403: Expired");
    }
}
