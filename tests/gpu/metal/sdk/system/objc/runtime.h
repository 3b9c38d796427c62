#pragma once

// metal-cpp expects Apple's compiler to predefine these two macros. They are defined here because
// every part of metal-cpp includes this header first.
#define __MAC_OS_X_VERSION_MIN_REQUIRED 140000
#ifdef __aarch64__
#define __arm64__ 1
#endif

struct objc_object {};

using id = objc_object*;
using Class = struct objc_class*;
using Protocol = objc_object;
using SEL = struct objc_selector*;

extern "C" {
Class objc_lookUpClass(const char* name);
Protocol* objc_getProtocol(const char* name);
SEL sel_registerName(const char* name);
}
