//! The rows that `jsonb_array_elements_text` makes of one. They are made as they are read, because a
//! long array beside a wide column is far larger than the log that had both.

use nuthatch_query::Value;
use serde_json::Value as Json;

/// The last `arrays` values give way to their elements side by side, and the position follows.
pub(crate) fn unnest(mut row: Vec<Value>, arrays: usize) -> Result<impl Iterator<Item = Vec<Value>>, String> {
    let arrays = row.split_off(row.len() - arrays).iter().map(elements).collect::<Result<Vec<_>, _>>()?;
    Ok((0..arrays.iter().map(Vec::len).max().unwrap_or(0)).map(move |at| {
        let elements = arrays.iter().map(|array| array.get(at).cloned().unwrap_or(Value::Null));
        row.iter().cloned().chain(elements).chain([Value::Int(at as i128 + 1)]).collect()
    }))
}

fn elements(array: &Value) -> Result<Vec<Value>, String> {
    let Value::Bytes(json) = array else { return Ok(Vec::new()) };
    let text = |element| match element {
        Json::Null => Ok(Value::Null),
        Json::String(text) => Ok(Value::Bytes(text.into())),
        other => printed(&other).map(|text| Value::Bytes(text.into())),
    };
    serde_json::from_slice::<Vec<_>>(json).map_err(|_| "a value is not an array")?.into_iter().map(text).collect()
}

/// As Postgres prints it.
fn printed(json: &Json) -> Result<String, String> {
    Ok(match json {
        Json::Array(items) => format!("[{}]", items.iter().map(printed).collect::<Result<Vec<_>, _>>()?.join(", ")),
        Json::Object(members) => {
            let mut members: Vec<_> = members.iter().collect();
            members.sort_unstable_by_key(|(key, _)| (key.len(), *key));
            let members =
                members.into_iter().map(|(key, value)| Ok(format!("{}: {}", Json::from(&**key), printed(value)?)));
            format!("{{{}}}", members.collect::<Result<Vec<_>, String>>()?.join(", "))
        }
        // Its digits have been lost in parsing.
        Json::Number(number) if number.is_f64() => {
            return Err("an array has a JSON number that is no bigint".to_owned());
        }
        scalar => scalar.to_string(),
    })
}
