//! JSON, lists and structs.
//!
//! A list or struct stays the `jsonb` that it came from, and its shape is applied to each part as that
//! is read. So it cannot be compared or be a result.

use std::collections::BTreeMap;

use sqlparser::ast::{AccessExpr, Expr, Subscript};

use crate::cast::{OnError, Target};
use crate::scope::{Scope, Uses};
use crate::value::{Ty, Value, list, unify};
use crate::{Error, Result};

/// Aliases can nest literals further than one expression can.
const MAX_DEPTH: usize = 16;
const MAX_PARTS: usize = 200;

#[derive(Clone, Debug, PartialEq)]
pub enum Shape {
    /// Known to be NULL, as the elements of `[]` are.
    Null,
    Scalar(Target),
    List(Box<Shape>),
    Struct(BTreeMap<String, Shape>),
}

impl Shape {
    /// The second argument of `from_json`.
    fn parse(json: &serde_json::Value) -> Result<Self> {
        match json {
            serde_json::Value::String(name) => match Target::named(name)? {
                Target::Time(_) => Err(Error::unsupported(format!("type {name} in from_json"))),
                target => Ok(Self::Scalar(target)),
            },
            serde_json::Value::Array(items) if items.len() == 1 => Ok(Self::List(Box::new(Self::parse(&items[0])?))),
            serde_json::Value::Object(members) => {
                let shapes = members.iter().map(|(name, shape)| Ok((name.clone(), Self::parse(shape)?)));
                shapes.collect::<Result<_>>().map(Self::Struct)
            }
            other => Err(Error::unsupported(format!("the structure {other}"))),
        }
    }

    fn of(ty: &Ty) -> Result<Self> {
        match ty {
            Ty::Null => Ok(Self::Null),
            Ty::Nested(shape) => Ok(shape.clone()),
            _ if ty.is_time() => Err(Error::unsupported("a time in a list or struct")),
            _ => Target::of(ty).map(Self::Scalar),
        }
    }

    pub fn join(&self, other: &Self) -> Option<Self> {
        match (self, other) {
            (Self::Null, shape) | (shape, Self::Null) => Some(shape.clone()),
            (Self::List(a), Self::List(b)) => Some(Self::List(Box::new(a.join(b)?))),
            (Self::Struct(a), Self::Struct(b)) if a.keys().eq(b.keys()) => {
                let members = a.iter().zip(b.values()).map(|((name, a), b)| Some((name.clone(), a.join(b)?)));
                members.collect::<Option<_>>().map(Self::Struct)
            }
            (a, b) => (a == b).then(|| a.clone()),
        }
    }

    /// Its depth and its number of parts.
    fn size(&self) -> (usize, usize) {
        let (depth, parts) = match self {
            Self::Null | Self::Scalar(_) => (0, 0),
            Self::List(element) => element.size(),
            Self::Struct(members) => members.values().map(Self::size).fold((0, 0), |a, b| (a.0.max(b.0), a.1 + b.1)),
        };
        (depth + 1, parts + 1)
    }

    /// Reads `jsonb` as this shape. What does not fit becomes NULL.
    fn read(&self, json: &str) -> Result<Value> {
        let (depth, parts) = self.size();
        if depth > MAX_DEPTH || parts > MAX_PARTS {
            let problem = format!("a list or struct has more than {MAX_DEPTH} levels or {MAX_PARTS} parts");
            return Err(Error::new(problem, "Read only the parts that are needed."));
        }
        let present = format!("nullif({json}, 'null'::jsonb)");
        Ok(match self {
            Self::Null => Value::new("NULL", Ty::Null),
            Self::List(_) => Value::new(format!("nuthatch.duck_list({json})"), Ty::Nested(self.clone())),
            Self::Struct(_) => Value::new(present, Ty::Nested(self.clone())),
            Self::Scalar(Target::Json) => Value::new(present, Ty::Json),
            Self::Scalar(Target::Text) => Value::new(json, Ty::Json).unquoted(),
            Self::Scalar(target) => {
                let kind = match target {
                    Target::Bool => "boolean",
                    Target::Whole(_) => "integer",
                    _ => "number",
                };
                Value::new(format!("nuthatch.duck_scalar({json}, '{kind}')"), Ty::Text).cast(target, OnError::Null)?
            }
        })
    }
}

impl Value {
    pub fn list_of(items: Vec<Self>) -> Result<Self> {
        let (items, ty) = unify(items.into_iter().map(Self::plain).collect::<Result<_>>()?)?;
        Shape::List(Box::new(Shape::of(&ty)?)).read(&format!("jsonb_build_array({})", list(&items)))
    }

    pub fn struct_of<'n>(members: impl Iterator<Item = (&'n str, Self)>) -> Result<Self> {
        let (mut shapes, mut args) = (BTreeMap::new(), Vec::<Self>::new());
        for (name, value) in members {
            let value = value.plain()?;
            shapes.insert(name.to_owned(), Shape::of(&value.ty)?);
            args.extend([Self::string(name), value]);
        }
        Shape::Struct(shapes).read(&format!("jsonb_build_object({})", list(&args)))
    }

    /// With text in its real form.
    fn plain(self) -> Result<Self> {
        if self.ty.is_text() { self.convert(&Ty::Text) } else { Ok(self) }
    }

    pub fn member(self, name: &str) -> Result<Self> {
        if let Ty::Nested(Shape::Struct(members)) = &self.ty
            && let Some((key, shape)) = members.iter().find(|member| member.0.eq_ignore_ascii_case(name))
        {
            return shape.read(&format!("({} -> {})", self.sql, Self::string(key).sql));
        }
        let remedy = "Name a field that the structure of from_json declares.";
        Err(Error::new(format!("{} has no field {name:?}", self.ty.name()), remedy))
    }

    fn element_shape(&self) -> Result<&Shape> {
        match &self.ty {
            Ty::Nested(Shape::List(shape)) => Ok(&**shape),
            other => Err(Error::new(format!("cannot use {} as a list", other.name()), "Read it with from_json.")),
        }
    }

    /// A function with a row for each element, and the element if `column` is that function's result.
    pub fn elements(&self, column: &str) -> Result<(String, Self)> {
        Ok((format!("jsonb_array_elements({})", self.sql), self.element_shape()?.read(column)?))
    }

    /// As [`Value::elements`], for their positions.
    pub fn subscripts(&self, column: &str) -> Result<(String, Self)> {
        self.element_shape()?;
        Ok((format!("generate_series(1, jsonb_array_length({}))", self.sql), Self::new(column, Ty::Integer)))
    }

    /// `->`, with a constant key, index, or path of the form `$.a[0]`.
    pub fn extract(self, path: &Self, on_error: OnError) -> Result<Self> {
        let unsupported = || Error::unsupported("a JSON path other than a constant key, index or $.key[index]");
        let text = match (path.literal.as_deref(), path.constant()) {
            (Some(text), _) if text.starts_with('$') => text[1..].to_owned(),
            (Some(key), _) if !key.contains(['.', '[']) => format!(".{key}"),
            (None, Some(index)) => format!("[{index}]"),
            _ => return Err(unsupported()),
        };
        let (mut sql, mut rest) = (self.cast(&Target::Json, on_error)?.sql, text.as_str());
        for _ in 0..MAX_DEPTH {
            if let Some((index, after)) = rest.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
                let index = index.parse::<i32>().map_err(|_| unsupported())?;
                (sql, rest) = (format!("(nuthatch.duck_list({sql}) -> ({index}))"), after);
            } else if let Some(tail) = rest.strip_prefix('.') {
                let end = tail.find(|c: char| !c.is_alphanumeric() && !"_-".contains(c)).unwrap_or(tail.len());
                if end == 0 {
                    return Err(unsupported());
                }
                (sql, rest) = (format!("({sql} -> {})", Self::string(&tail[..end]).sql), &tail[end..]);
            }
        }
        if rest.is_empty() { Ok(Self::new(sql, Ty::Json)) } else { Err(unsupported()) }
    }

    /// JSON as `->>` gives it.
    pub fn unquoted(self) -> Self {
        Self::new(format!("nuthatch.duck_text({})", self.sql), Ty::Text)
    }
}

/// A call, if it is to one of the functions of JSON or lists.
pub fn function(name: &str, args: &[Value], on_error: OnError) -> Option<Result<Value>> {
    let json = |value: &Value| value.clone().cast(&Target::Json, on_error);
    let length = |json: Value| Value::new(format!("nuthatch.duck_length({})", json.sql), Ty::Integer);
    Some(match (name, args) {
        ("from_json" | "json_transform", [value, structure]) => {
            match serde_json::from_str::<serde_json::Value>(structure.literal.as_deref()?) {
                Ok(shape) => Shape::parse(&shape).and_then(|shape| shape.read(&json(value)?.sql)),
                Err(error) => Err(Error::new(format!("the structure of {name} is not JSON: {error}"), "Correct it.")),
            }
        }
        ("json_extract", [value, path]) => value.clone().extract(path, on_error),
        ("json_extract_string", [value, path]) => value.clone().extract(path, on_error).map(Value::unquoted),
        ("json_array_length", [value]) => json(value).map(length),
        ("json_valid", [value]) => value.clone().cast(&Target::Json, OnError::Null).map(|parsed| {
            Value::new(format!("CASE WHEN {} IS NOT NULL THEN {} IS NOT NULL END", value.sql, parsed.sql), Ty::Bool)
        }),
        ("len" | "length" | "array_length", [value]) if value.element_shape().is_ok() => Ok(length(value.clone())),
        ("list_value", _) => Value::list_of(args.to_vec()),
        ("string_split" | "str_split" | "split", [text, separator]) => text.clone().text().and_then(|text| {
            let parts = format!("to_jsonb(nuthatch.duck_split({text}, {}))", separator.clone().text()?);
            Shape::List(Box::new(Shape::Scalar(Target::Text))).read(&parts)
        }),
        _ => return None,
    })
}

impl Scope<'_> {
    /// A value followed by fields and subscripts.
    pub fn access(&self, root: &Expr, mut chain: &[AccessExpr]) -> Result<Value> {
        let mut value = if let Expr::Identifier(first) = root {
            let mut path = vec![first.clone()];
            while let [AccessExpr::Dot(Expr::Identifier(name)), rest @ ..] = chain {
                path.push(name.clone());
                chain = rest;
            }
            self.resolve(&path)?
        } else {
            self.expr(root)?
        };
        for step in chain {
            value = match step {
                AccessExpr::Dot(Expr::Identifier(name)) => value.member(&name.value)?,
                AccessExpr::Subscript(Subscript::Index { index }) => {
                    let index = self.expr(index)?;
                    match index.literal.clone() {
                        Some(name) => value.member(&name)?,
                        None => {
                            let element = format!("nuthatch.duck_element({}, {})", value.sql, index.position()?);
                            value.element_shape()?.read(&element)?
                        }
                    }
                }
                other => return Err(Error::unsupported(other)),
            };
        }
        Ok(value)
    }

    /// Moves a set function of the select list to `FROM`, since Postgres allows none inside a `CASE`.
    pub fn unnest(&self, expr: &Expr, rows: fn(&Value, &str) -> Result<(String, Value)>) -> Result<Value> {
        let Some((alias, mut functions)) = self.unnests.take() else {
            return Err(Error::unsupported("unnest outside the select list, or inside another unnest"));
        };
        let (function, value) = rows(&self.expr(expr)?, &format!("{alias}.c{}", functions.len()))?;
        functions.push(function);
        self.unnests.replace(Some((alias, functions)));
        self.note(Uses { column: true, ..Uses::default() });
        Ok(value)
    }
}
