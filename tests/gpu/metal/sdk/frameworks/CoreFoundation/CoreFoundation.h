#pragma once

#include <dispatch/dispatch.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

using CFStringRef = const struct __CFString*;
using CFTimeInterval = double;
using CFTypeRef = const void*;
