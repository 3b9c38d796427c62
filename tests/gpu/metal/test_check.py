"""Sources that the MSL check must reject, each for a stated reason, and some it must accept."""

import pytest

from tests.gpu.metal.msl.check import InvalidMSL, Kernel, Parameter, check

HEADER = """#include <metal_stdlib>
using namespace metal;
struct S {
  float v;
  float get() const { return v; }
};
"""


def kernel(body="", before=""):
    return f"""{HEADER}{before}
[[kernel]] void k(device float* o [[buffer(0)]], device S* ds [[buffer(1)]],
                  constant S& cs [[buffer(2)]], device bfloat* b [[buffer(3)]],
                  threadgroup S* ts [[threadgroup(0)]], uint i [[thread_position_in_grid]]) {{
  {body}
}}"""


def signature(parameters):
    return f"{HEADER}[[kernel]] void k({parameters}) {{}}"


REJECTED = {
    "needs an address space": {
        "pointer": kernel("float x; float* p = &x;"),
        "reference": kernel("float x; auto& r = x;"),
        "parameter": kernel(before="void f(float& x) {}"),
        "array parameter": kernel(before="void f(float x[4]) {}"),
        "array reference": kernel(before="void f(float (&x)[4]) {}"),
        "template parameter": kernel(before="template <class T> void f(const T& x) {}"),
        "field": kernel(before="struct P { float* p; };"),
        "alias": kernel(before="template <class T> using P = T*;"),
        "result": kernel(before="float& f(thread float& x) { return x; }"),
        "cast": kernel("float x; o[0] = *reinterpret_cast<int*>(&x);"),
        "space of an argument": kernel(
            before="template <class> struct B {}; void f(B<device float*>& b) {}"
        ),
    },
    "another address space": {
        "device to thread": kernel("thread float* p = o;"),
        "element to reference": kernel("f(o[0]);", "void f(thread float& x) {}"),
        "constant to reference": kernel("f(cs);", "void f(const thread S& s) {}"),
        "reference cast": kernel("o[0] = (thread float&)o[1];"),
        "method on device": kernel("o[0] = ds->get();"),
        "method on constant": kernel("o[0] = cs.get();"),
        "method on threadgroup": kernel("o[0] = ts[0].get();"),
        "own assignment on device": kernel(
            "*reinterpret_cast<device A*>(o) = 1;", "struct A { void operator=(int) {} };"
        ),
        "own constructor from device": kernel(
            "A a(o[0]);", "struct A { A(const thread float&) {} };"
        ),
    },
    "address spaces differ": {
        "deduced reference": kernel("f(o[0]);", "template <class T> void f(thread T& x) {}"),
    },
    "no matching function": {
        "device to threadgroup": kernel("f(o);", "void f(threadgroup float* p) {}"),
        "device to constant": kernel("f(o);", "void f(constant float* p) {}"),
        "shuffle of bfloat": kernel("simd_shuffle_xor(b[0], 1);"),
        "shuffle of long": kernel("simd_shuffle_xor(long(i), 1);"),
        "shuffle of bool": kernel("simd_shuffle(i > 0, 1);"),
        "shuffle of a struct": kernel("simd_shuffle(S{}, 1);"),
        "mixed types": kernel("max(1, i);"),
        "math on bfloat": kernel("fabs(b[0]);"),
        "matrix load of other elements": kernel("simdgroup_float8x8 m; simdgroup_load(m, b);"),
        "product into a constant": kernel(
            "const simdgroup_float8x8 m = {}; simdgroup_multiply_accumulate(m, m, m, m);"
        ),
        "popcount of float": kernel("popcount(o[0]);"),
    },
    "changes the address space|not allowed": {
        "C cast": kernel("o[0] = *(threadgroup float*)o;"),
        "cast to thread": kernel("o[0] = *reinterpret_cast<thread float*>(o);"),
    },
    "reinterpret_cast a pointer": {
        "C cast of the type": kernel("o[0] = *(device int*)o;"),
        "cast of a reference": kernel("o[0] = reinterpret_cast<device int&>(o[1]);"),
    },
    "cannot initialize": {"bfloat to half": kernel("half h = b[0];")},
    "vector element": {
        "reference into a matrix": kernel(
            "simdgroup_float8x8 m; thread float& x = m.thread_elements()[0];"
        )
    },
    "const-qualified": {"write to constant": kernel("cs.v = 1;")},
    "must be in the constant address space": {
        "const global": kernel(before="const int n = 4;"),
        "constexpr global": kernel(before="namespace a { constexpr int n = 4; }"),
        "static member": kernel(before="template <int> struct Q { static constexpr int n = 4; };"),
    },
    "is static": {"static local": kernel("static int n = 0;")},
    # The kernels take all their threadgroup memory as an argument, so that the planner and the mock
    # can count it.
    "qualified with an address space": {"threadgroup array": kernel("threadgroup float t[16384];")},
    "explicit conversion": {
        "float to bfloat": kernel("b[0] = o[0];"),
        "int to bfloat": kernel("b[0] = i;"),
        "in a template": kernel("f(b);", "template <class T> void f(device T* p) { *p = 1.5f; }"),
    },
    "as_type takes": {
        "sizes differ": kernel("as_type<ushort>(o[0]);"),
        "struct": kernel("as_type<uint>(S{});"),
    },
    "poisoned": {
        "double": kernel("double d = 1;"),
        "goto": kernel("goto end; end:;"),
        "new": kernel("new int;"),
        "virtual": kernel(before="struct V { virtual void f(); };"),
        "keyword as a name": kernel("int vertex = 1;"),
    },
    "MSL has no": {
        "long long": kernel("long long n = 1;"),
        "long long literal": kernel("o[0] = 1ull << i;"),
        "derived class": kernel(before="struct D : S {};"),
        "delete": kernel("thread int* p = nullptr; delete p;"),
    },
    "cannot be a kernel's argument": {"size_t field": kernel(before="struct P { size_t n; };")},
    "lambdas": {"lambda": kernel("auto f = [](float x) { return x; };")},
    "C\\+\\+17": {"if constexpr": kernel("if constexpr (true) {}")},
    "does not return": {"missing return": kernel(before="int f(int x) { if (x) return 1; }")},
    "unknown pragma": {"pragma": kernel("\n#pragma unrol\n")},
    "undeclared": {
        "C++ library": kernel("std::max(1, 2);"),
        "fast by default": kernel("exp(1.f);"),
    },
    "unknown attribute": {
        "misspelt": signature("uint i [[thread_pos_in_grid]]"),
        "absent": signature("device float* o"),
        "on a function": kernel(before="[[inlined]] void f() {}"),
    },
    "repeats": {"index": signature("device int* a [[buffer(0)]], device int* b [[buffer(0)]]")},
    "beyond the last index": {"index 31": signature("device int* a [[buffer(31)]]")},
    "takes a pointer": {
        "buffer by value": signature("int a [[buffer(0)]]"),
        "buffer in thread": signature("thread int* a [[buffer(0)]]"),
        "threadgroup in device": signature("device int* a [[threadgroup(0)]]"),
    },
    "takes uint": {"signed position": signature("int i [[thread_position_in_grid]]")},
    "more than 1024": {
        "group too large": HEADER
        + "[[kernel, max_total_threads_per_threadgroup(2048)]] void k() {}"
    },
    "returns void": {"kernel with a result": HEADER + "[[kernel]] int k() { return 0; }"},
    "must have one": {
        "no kernel": HEADER,
        "template kernel": HEADER + "template <class T> [[kernel]] void k() {}",
    },
    "does not include": {"no library": "[[kernel]] void k() {}"},
}

ACCEPTED = {
    "conversions": kernel("b[0] = bfloat(o[0]); float f = b[0]; half h = f; o[1] = max(f, 1.0);"),
    "struct copies": kernel("S s = ds[0]; ds[1] = s; ts[0] = cs; s = ts[1]; o[0] = s.get();"),
    "references": kernel(
        "S s = {}; f(s); f(S{});", "template <class T> void f(const thread T& x) { x.get(); }"
    ),
    "deduced pointers": kernel(
        "float x; auto p = &x; auto q = o; f(p);", "template <class T> T f(T p) { return p; }"
    ),
    "constants": kernel(
        "float a[Q<2>::n * n];",
        "constant constexpr int n = 4;"
        "template <int N> struct Q { static constant constexpr int n = N; };",
    ),
    "matrices": kernel(
        "simdgroup_float8x8 m, n; simdgroup_load(m, o); n.thread_elements()[1] = o[0];"
        "simdgroup_multiply_accumulate(n, m, m, n); simdgroup_store(n, o);"
    ),
    "products in types": kernel(
        before="template <int> struct B {};"
        "template <int N> B<N * 2> f(B<N * 2> b) { int a[N * 2]; return b; }"
    ),
}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        pytest.param(text, reason, id=name)
        for reason, cases in REJECTED.items()
        for name, text in cases.items()
    ],
)
def test_rejects(text, reason):
    with pytest.raises(InvalidMSL, match=f"error: .*({reason})"):
        check(text)


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepts(name):
    check(ACCEPTED[name])


def test_names_the_file_and_line():
    with pytest.raises(InvalidMSL, match=r"^tile\.h:8: error: 'float &' needs"):
        check(kernel(before='#line 7 "tile.h"\nvoid f(device float* a,\n float& b) {}'))


def test_reads_the_signature():
    text = f"""{HEADER}#define NAME scale
    #define THREADS 96
    inline __attribute__((always_inline)) void forced() {{}}
    template <int N> inline void hinted() {{}}
    [[kernel, max_total_threads_per_threadgroup(THREADS)]]
    void NAME(constant S& s [[buffer(7)]], ushort t [[thread_index_in_simdgroup]]) {{}}
    """
    assert check(text) == Kernel(
        "scale",
        (
            Parameter("s", "buffer", 7, "constant"),
            Parameter("t", "thread_index_in_simdgroup", 0, ""),
        ),
        max_threads=96,
        calls=("get", "hinted"),
    )
