//! Decides, without compiling it, whether a component is a handler that stays within its grants.

use wasmtime::wasmparser::component_types::{ComponentDefinedType, ComponentEntityType, ComponentValType};
use wasmtime::wasmparser::types::Types;
use wasmtime::wasmparser::{
    self, ComponentInstance, ComponentTypeRef, Parser, Payload, PrimitiveValType, TypeBounds, Validator, WasmFeatures,
};

use crate::guest::EXPORT;
use crate::limits::{COMPONENT_BYTES, FUNCTION_BYTES, MB, NESTED_INSTANCES};
use crate::{Capabilities, excerpt};

/// No threads and no relaxed SIMD, whose results differ between runs or machines.
const FEATURES: WasmFeatures = WasmFeatures::WASM2
    .union(WasmFeatures::COMPONENT_MODEL)
    .union(WasmFeatures::EXTENDED_CONST)
    .union(WasmFeatures::MULTI_MEMORY)
    .union(WasmFeatures::TAIL_CALL)
    .difference(WasmFeatures::GC_TYPES);

/// Toolchains import these whether or not a program uses them. The host makes them inert.
const INERT: [(&str, &str); 7] = [
    ("wasi:cli", "environment exit stdin stdout stderr"),
    ("wasi:cli", "terminal-input terminal-output terminal-stdin terminal-stdout terminal-stderr"),
    ("wasi:clocks", "monotonic-clock wall-clock"),
    ("wasi:filesystem", "preopens types"),
    ("wasi:io", "error poll streams"),
    ("wasi:random", "insecure insecure-seed random"),
    ("wasi:sockets", "instance-network ip-name-lookup network tcp tcp-create-socket udp udp-create-socket"),
];

/// Checks that `component` is valid, exports `handle`, and imports nothing beyond `capabilities`.
pub fn check(component: &[u8], capabilities: &Capabilities) -> Result<(), String> {
    if component.len() > COMPONENT_BYTES {
        return Err(format!("the component is larger than {} MB", COMPONENT_BYTES / MB));
    }
    if Parser::is_core_wasm(component) {
        return Err("the file is a core module; make a component of it with `wasm-tools component new`".to_owned());
    }
    if !Parser::is_component(component) {
        return Err("the file is not a WebAssembly component".to_owned());
    }
    let types = Validator::new_with_features(FEATURES).validate_all(component).map_err(invalid)?;
    check_sections(component, capabilities)?;
    if !exports_handle(&types) {
        let signature = "func(inputs: list<list<u8>>) -> result<list<list<u8>>, string>";
        return Err(format!("the component does not export `{EXPORT}: {signature}`; build it against wit/handler.wit"));
    }
    Ok(())
}

fn invalid(cause: wasmparser::Error) -> String {
    format!("the component is not valid: {}", excerpt(&cause.to_string()))
}

fn check_sections(component: &[u8], capabilities: &Capabilities) -> Result<(), String> {
    let (mut depth, mut instances) = (0, 0);
    for payload in Parser::new(0).parse_all(component) {
        match payload.map_err(invalid)? {
            Payload::Version { .. } => depth += 1,
            Payload::End(_) => depth -= 1,
            // What a nested component imports comes from its parent, not from the host.
            Payload::ComponentImportSection(imports) if depth == 1 => {
                for import in imports {
                    let import = import.map_err(invalid)?;
                    if !matches!(import.ty, ComponentTypeRef::Type(TypeBounds::Eq(_))) {
                        check_import(import.name.name, capabilities)?;
                    }
                }
            }
            Payload::ComponentInstanceSection(section) => {
                instances +=
                    section.into_iter().filter(|i| matches!(i, Ok(ComponentInstance::Instantiate { .. }))).count();
            }
            Payload::CodeSectionEntry(body) if body.as_bytes().len() > FUNCTION_BYTES => {
                return Err(format!("the component has a function larger than {} MB", FUNCTION_BYTES / MB));
            }
            _ => {}
        }
    }
    if instances > NESTED_INSTANCES {
        return Err(format!("the component instantiates more than {NESTED_INSTANCES} others"));
    }
    Ok(())
}

fn check_import(name: &str, capabilities: &Capabilities) -> Result<(), String> {
    let (path, version) = name.split_once('@').unwrap_or_default();
    let (package, interface) = path.split_once('/').unwrap_or_default();
    let released = |series: &str| version.strip_prefix(series).is_some_and(|patch| patch.parse::<u32>().is_ok());
    let inert = INERT.iter().any(|&(known, names)| known == package && names.split(' ').any(|name| name == interface));
    let (capability, granted) = match path {
        "wasi:http/types" | "wasi:http/outgoing-handler" if released("0.2.") => ("http", !capabilities.http.is_empty()),
        "nuthatch:handler/key-value" if released("0.1.") => ("key_value", capabilities.key_value),
        _ if inert && released("0.2.") => return Ok(()),
        _ => return Err(format!("the component imports \"{}\", which no handler can have", excerpt(name))),
    };
    if !granted {
        return Err(format!("the component imports \"{}\" without the capability \"{capability}\"", excerpt(name)));
    }
    Ok(())
}

fn exports_handle(types: &Types) -> bool {
    let Some(ComponentEntityType::Func(id)) = types.component_item_for_export(EXPORT).map(|item| item.ty) else {
        return false;
    };
    let function = &types[id];
    let ([(_, inputs)], Some(ComponentValType::Type(result))) = (&*function.params, function.result) else {
        return false;
    };
    let ComponentDefinedType::Result { ok: Some(ok), err: Some(err), .. } = &types[result] else {
        return false;
    };
    is_nested(types, *inputs, 2, PrimitiveValType::U8)
        && is_nested(types, *ok, 2, PrimitiveValType::U8)
        && is_nested(types, *err, 0, PrimitiveValType::String)
}

/// Whether `ty` is `item` inside so many lists.
fn is_nested(types: &Types, ty: ComponentValType, lists: usize, item: PrimitiveValType) -> bool {
    match ty {
        ComponentValType::Primitive(found) => lists == 0 && found == item,
        ComponentValType::Type(id) => match &types[id] {
            ComponentDefinedType::Primitive(found) => lists == 0 && *found == item,
            ComponentDefinedType::List { element, .. } => lists > 0 && is_nested(types, *element, lists - 1, item),
            _ => false,
        },
    }
}
