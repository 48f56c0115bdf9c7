//! An effectful handler: labels each transfer's receiver, asking a web service once per address.
//!
//! The service answers `GET /labels/0x…` with the label as text, or with 404 if there is none.

use std::io::Read;
use std::sync::Arc;

use arrow_array::{ArrayRef, FixedSizeBinaryArray, Int32Array, RecordBatch, StringArray};
use batches::{Columns, column};
use nuthatch::handler::key_value;
use wasip2::http::outgoing_handler;
use wasip2::http::types::{Fields, OutgoingRequest, Scheme};

wit_bindgen::generate!({ path: "../../../wit", world: "effectful" });

struct Labels;
export!(Labels);

impl Guest for Labels {
    fn handle(inputs: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, String> {
        batches::map(&inputs, labelled)
    }
}

fn labelled(transfers: &RecordBatch) -> batches::Result<Columns> {
    let sources: &Int32Array = column(transfers, "_row")?;
    let to: &FixedSizeBinaryArray = column(transfers, "to")?;
    let labels = to.iter().flatten().map(label).collect::<batches::Result<Vec<_>>>()?;
    Ok(vec![
        ("_row", Arc::new(sources.clone()) as ArrayRef),
        ("account", Arc::new(to.clone()) as ArrayRef),
        ("label", Arc::new(StringArray::from(labels)) as ArrayRef),
    ])
}

fn label(address: &[u8]) -> batches::Result<Option<String>> {
    let digits: Vec<String> = address.iter().map(|byte| format!("{byte:02x}")).collect();
    let address = format!("0x{}", digits.concat());
    let label = match key_value::get(&address) {
        Some(cached) => cached,
        None => {
            let fetched = fetch(&address)?;
            // When the cache is full, the address is asked for again next time.
            let _ = key_value::set(&address, &fetched);
            fetched
        }
    };
    Ok((!label.is_empty()).then(|| String::from_utf8_lossy(&label).into_owned()))
}

fn fetch(address: &str) -> batches::Result<Vec<u8>> {
    let environment = wasip2::cli::environment::get_environment();
    let (_, hosts) = environment.iter().find(|(name, _)| name == "NUTHATCH_HTTP").ok_or("no host was granted")?;
    let host = hosts.split(',').next().unwrap_or_default();
    let scheme = if host.starts_with("127.0.0.1:") { Scheme::Http } else { Scheme::Https };

    let request = OutgoingRequest::new(Fields::new());
    request.set_scheme(Some(&scheme)).map_err(|()| "the scheme is not valid")?;
    request.set_authority(Some(host)).map_err(|()| "the host is not valid")?;
    request.set_path_with_query(Some(&format!("/labels/{address}"))).map_err(|()| "the path is not valid")?;
    let pending = outgoing_handler::handle(request, None)?;
    pending.subscribe().block();
    let response = pending.get().and_then(Result::ok).ok_or("there is no response")??;

    let mut label = Vec::new();
    match response.status() {
        200 => {
            let body = response.consume().map_err(|()| "the response has no body")?;
            body.stream().map_err(|()| "the response has no body")?.read_to_end(&mut label)?;
        }
        404 => {}
        status => return Err(format!("{host} answered with status {status}").into()),
    }
    Ok(label)
}
