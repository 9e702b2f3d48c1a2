//! Bounds the two functions that multiply the length of a text, and so could fill the memory when chained.

use cel::{
    Context, ExecutionError, IdedExpr, Value,
    common::ast::{CallExpr, Expr, LiteralValue},
};

const LONGEST_TEXT: usize = 4 << 20;

type Outcome = Result<Value, ExecutionError>;

fn within_bounds(function: &str, bytes: usize, pieces: usize, added: usize) -> Result<(), ExecutionError> {
    match pieces.saturating_mul(added).saturating_add(bytes) {
        ..=LONGEST_TEXT => Ok(()),
        _ => Err(ExecutionError::function_error(function, "the text would be longer than 4 MiB")),
    }
}

fn replace(text: Value, old: Value, new: Value, most: Value) -> Outcome {
    let (Value::String(text), Value::String(old), Value::String(new), Value::Int(most)) =
        (text, old, new, most)
    else {
        return Err(ExecutionError::function_error("replace", "it takes texts, and a whole number"));
    };
    let count = text.matches(old.as_str()).take(usize::try_from(most).unwrap_or(usize::MAX)).count();
    within_bounds("replace", text.len(), count, new.len())?;
    Ok(text.replacen(old.as_str(), &new, count).into())
}

fn join(list: Value, separator: Value) -> Outcome {
    let not_texts = || ExecutionError::function_error("join", "it takes a list of texts, and a text");
    let (Value::List(items), Value::String(separator)) = (list, separator) else { return Err(not_texts()) };
    let texts =
        items.iter().map(|item| if let Value::String(text) = item { Some(text.as_str()) } else { None });
    let texts: Vec<&str> = texts.collect::<Option<_>>().ok_or_else(not_texts)?;
    within_bounds("join", texts.iter().map(|text| text.len()).sum(), texts.len(), separator.len())?;
    Ok(texts.join(&separator).into())
}

pub(super) fn declare(library: &mut Context) {
    // This cannot fail, since no CEL function has such a name.
    let _ = library.add_function("@replace", replace);
    let _ = library.add_function("@join", join);
}

/// Redirects a call of the library's `replace` or `join` to the bounded version here.
pub(super) fn guard(call: &mut CallExpr) {
    let default = match (call.func_name.as_str(), call.args.len()) {
        ("replace", 2) => Some(LiteralValue::Int((-1).into())),
        ("join", 0) => Some(LiteralValue::String(String::new().into())),
        ("replace", 3) | ("join", 1) => None,
        _ => return,
    };
    let Some(target) = call.target.take() else { return };
    call.func_name.insert(0, '@');
    call.args.insert(0, *target);
    call.args.extend(default.map(|literal| IdedExpr { id: 0, expr: Expr::Literal(literal) }));
}
