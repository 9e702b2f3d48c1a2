//! Arithmetic that treats `8` and `8.0` alike.
//!
//! CEL does not mix integers and doubles, and truncates when it divides integers. A sensor writes
//! its reading either way, so one expression would give different answers for the same number.

use cel::{
    Context, ExecutionError, IdedExpr, Value,
    common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, operators},
};

type Outcome = Result<Value, ExecutionError>;
type Operation = fn(Value, Value) -> Outcome;

/// CEL's operator, the function that stands in for it, and what that does.
const LOOSE: [(&str, &str, Operation); 5] = [
    (operators::ADD, "@add", |a, b| promote(a, b, |a, b| a + b)),
    (operators::SUBSTRACT, "@subtract", |a, b| promote(a, b, |a, b| a - b)),
    (operators::MULTIPLY, "@multiply", |a, b| promote(a, b, |a, b| a * b)),
    (operators::DIVIDE, "@divide", divide),
    (operators::MODULO, "@remainder", remainder),
];

/// The functions of `math` that take only doubles.
const OF_DOUBLES: [&str; 7] = ["round", "floor", "ceil", "trunc", "isNaN", "isInf", "isFinite"];

fn as_float(value: &Value) -> Option<f64> {
    match value {
        Value::Int(number) => Some(*number as f64),
        Value::Float(number) => Some(*number),
        _ => None,
    }
}

fn promote(a: Value, b: Value, operation: Operation) -> Outcome {
    match (&a, &b, as_float(&a).zip(as_float(&b))) {
        (Value::Int(_), Value::Int(_), _) | (_, _, None) => operation(a, b),
        (_, _, Some((a, b))) => operation(a.into(), b.into()),
    }
}

fn divide(a: Value, b: Value) -> Outcome {
    match (&a, &b, as_float(&a).zip(as_float(&b))) {
        (_, _, Some((_, 0.0))) => Err(ExecutionError::DivisionByZero(a)),
        (Value::Int(x), Value::Int(y), _) if x.checked_rem(*y) == Some(0) => a / b,
        (_, _, Some((a, b))) => Ok((a / b).into()),
        _ => a / b,
    }
}

fn remainder(a: Value, b: Value) -> Outcome {
    match (&a, &b, as_float(&a).zip(as_float(&b))) {
        (Value::Int(_), Value::Int(_), _) | (_, _, None) => a % b,
        (_, _, Some((a, b))) => Ok((a % b).into()),
    }
}

pub(super) fn declare(library: &mut Context) {
    for (_, name, operation) in LOOSE {
        // No function of CEL's has such a name.
        let _ = library.add_function(name, move |a: Value, b: Value| operation(a, b));
    }
}

pub(super) fn loosen(mut tree: IdedExpr) -> IdedExpr {
    loosen_in_place(&mut tree);
    tree
}

/// Returns whether the value is an integer whatever the record holds. Such arithmetic stays CEL's.
fn loosen_in_place(node: &mut IdedExpr) -> bool {
    let entries = match &mut node.expr {
        Expr::Literal(literal) => return matches!(literal, LiteralValue::Int(_) | LiteralValue::UInt(_)),
        Expr::Call(call) => {
            call.target.as_deref_mut().map(loosen_in_place);
            let integers = call.args.iter_mut().map(loosen_in_place).filter(|integer| *integer).count();
            for argument in call.args.iter_mut().filter(|_| OF_DOUBLES.contains(&call.func_name.as_str())) {
                let args = vec![std::mem::take(argument)];
                argument.expr = Expr::Call(CallExpr { func_name: "double".to_owned(), target: None, args });
            }
            super::growth::guard(call);
            return match LOOSE.iter().find(|(operator, ..)| *operator == call.func_name) {
                Some(_) if integers == 2 => true,
                Some((_, name, _)) => {
                    call.func_name = (*name).to_owned();
                    false
                }
                None => ["int", "uint", "size"].contains(&call.func_name.as_str()),
            };
        }
        Expr::Comprehension(each) => vec![&mut each.iter_range, &mut each.loop_step],
        Expr::List(list) => list.elements.iter_mut().collect(),
        Expr::Select(select) => vec![&mut *select.operand],
        Expr::Map(map) => {
            let values = map.entries.iter_mut().map(|entry| match &mut entry.expr {
                EntryExpr::StructField(field) => &mut field.value,
                EntryExpr::MapEntry(entry) => &mut entry.value,
            });
            values.collect()
        }
        Expr::Unspecified | Expr::Ident(_) | Expr::Struct(_) => Vec::new(),
    };
    entries.into_iter().for_each(|child| _ = loosen_in_place(child));
    false
}
